"""What every result can do: print, show as HTML, become a table, plot and save."""

from __future__ import annotations


class Presentable:
    pass
