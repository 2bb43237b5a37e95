"""The predictor: FastDeploy's layout, computed from a config."""
