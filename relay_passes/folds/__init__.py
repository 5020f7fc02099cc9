"""Passes that fold float layers into each other before calibration, where the cost model finds that faster."""
