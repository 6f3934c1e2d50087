"""Stand-ins for onnx_tf, tf2onnx and graph_def_editor. A script changes only its import."""
