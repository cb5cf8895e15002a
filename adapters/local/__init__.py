"""What models in this process share, whether transformers or vLLM runs them."""
