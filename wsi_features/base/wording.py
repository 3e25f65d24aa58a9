"""Nouns and durations as they are printed."""


def plural(noun: str) -> str:
    return {"patch": "patches", "query": "queries"}.get(noun, f"{noun}s")


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    minutes = round(seconds / 60)
    if minutes < 90:
        return f"{minutes} min"
    return f"{minutes // 60} h {minutes % 60:02} min"
