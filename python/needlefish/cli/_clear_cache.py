"""`needlefish clear-cache`."""

from needlefish._core.library import ops


def clear_cache() -> None:
    """Delete the compiled GPU kernels. Each is compiled again when it is next used."""
    folder = ops._cache_directory()
    if left := ops._clear_cache():
        raise OSError(f"{left} bytes of kernels in {folder} could not be removed")
    print(f"{folder} holds no kernels" if folder else "There is no kernel cache")
