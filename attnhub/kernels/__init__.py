"""attnhub's own Triton and Gluon kernels. Importing any module here imports Triton, so do it lazily."""
