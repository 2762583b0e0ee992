"""Train the two networks of shards/sector on synthetic pictures alone.

fields, color_maps -> echoes, photographs, lettering, graphics, degradation
-> patches (for overlays.onnx), layouts and screens (for layout.onnx) -> networks -> __main__
"""
