"""The predictor: FastDeploy's layout, computed from a config. `prediction` is the way in."""
