"""Every use of a private torch API, so that a new release breaks things in one place."""

from tgrad.torch_private.autograd import *  # noqa: F403
from tgrad.torch_private.dispatch import *  # noqa: F403
from tgrad.torch_private.tracers import *  # noqa: F403
from tgrad.torch_private.transforms import *  # noqa: F403
