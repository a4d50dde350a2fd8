"""The default estimators as ONNX graphs. No other part knows about exporting."""
