"""Generation: `infer_guard`, the vLLM and transformers engines, and the verified weight sync."""
