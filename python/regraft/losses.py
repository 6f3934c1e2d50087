"""Each loss is a scalar tensor, unless its reduction is "none". Labels never broadcast."""

from regraft._core.losses import *  # noqa: F403
