"""A learner on episodes of images."""

from support.frozen import Frozen

FILM = {"episodes": [(3, True), (23, False), (1, False)], "shapes": [[12, 9, 3]], "masked": True}
SHORT = {"agent__sequence_length": 4, "agent__burn_in": 3, "agent__stride": 2}


def filmed(transport, **settings):
    return Frozen(transport, "Film", FILM, **SHORT | {"env__frame_stack": 3} | settings)
