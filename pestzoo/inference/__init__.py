"""Prediction, embeddings and heatmaps.

An image passes through `classifier` (decoding, batching and `Prediction`), then a backend, then
`module` (normalization, the model, temperature scaling and the OOD score). `gradcam` computes the
attribution map that `heatmap` draws.

To add a runtime, subclass `InferenceBackend` in a new module of `backends/`, and select it in
`backends.create_backend`.
"""
