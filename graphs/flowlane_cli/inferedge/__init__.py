"""InferEdge's formats: results, Forge's hand-offs, worker jobs, Jetson evidence and reports."""
