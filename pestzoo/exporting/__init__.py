"""Export of a trained model to one ONNX file.

`export` runs these steps: `graph` traces the model, `verification` compares the graph with PyTorch,
`quantization` optionally reduces it to 8 bits on the data from `images`, and `metadata` describes
the file for a client.
"""
