"""Recording a step once as a CUDA graph, and replaying it. Nothing here imports Lightning."""
