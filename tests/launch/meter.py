"""Watching the test encoder's progress from outside its process."""

from tests.support import wait_until


class Meter:
    """Slows the test encoder down, and counts the rows that it computes."""

    def __init__(self, folder, row_seconds):
        self.path = folder / "rows.log"
        self.path.touch()
        self.env = {"TEST_ROW_LOG": str(self.path), "TEST_ROW_SECONDS": str(row_seconds)}

    @property
    def rows(self):
        return self.path.stat().st_size  # the encoder appends one byte for each row

    def wait_for(self, more):
        """Wait until that many more rows have been computed."""
        goal = self.rows + more
        wait_until(lambda: self.rows >= goal)
