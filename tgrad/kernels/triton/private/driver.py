"""Questions about Triton's GPU driver. Importing this module does not import Triton."""


def load() -> None:
    """Builds or finds the driver's C extension, and raises whatever Triton raises if it cannot."""
    import triton

    triton.runtime.driver.active.get_current_target()


def has_custom_builder() -> bool:
    """Whether the user has told Triton to build its C extensions without the system's compiler."""
    import triton

    return bool(triton.knobs.build.impl)


def has_shared_launcher() -> bool:
    """Whether one launcher serves all kernels. Triton 3.6 builds one for each signature."""
    import triton

    return hasattr(getattr(triton.runtime.driver.active, "utils", None), "launch")
