"""FastDeploy's rollout model: built for real, or predicted from the config."""
