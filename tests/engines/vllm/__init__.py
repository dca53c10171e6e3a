def platform_class():
    """The entry point by which vLLM finds the tests' platform for a CPU."""
    return f"{__name__}.cpu_platform.Platform"
