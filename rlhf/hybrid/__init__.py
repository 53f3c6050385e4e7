"""`infer_guard` and `Predictor`: the switch between training and generation in one process. Private."""
