"""Distillation objectives. All but `FeatureRegularizationLoss` use a frozen text encoder, and need transformers."""
