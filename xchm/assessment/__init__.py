"""Assess a finished map: its scores, intervals, stand means, change, figures and report."""
