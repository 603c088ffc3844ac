"""Plain functions of out-of-fold predictions: metrics, intervals, label scores and calibration."""
