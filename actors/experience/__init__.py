"""From an actor's steps to the transitions and sequences that it sends to replay."""
