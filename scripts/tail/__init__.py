"""The CUDA programs that benchmark and stress the fused tail, and what builds and runs them."""
