"""Where a policy's steps are computed: in the actor, or batched in a server."""
