def error_of(function, *args, **kwargs):
    """Return what a call raises, as text that can leave a rank; or None."""
    try:
        function(*args, **kwargs)
    except (Exception, SystemExit) as error:
        return f"{type(error).__name__}: {error}"
    return None
