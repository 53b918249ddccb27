# The wheels bring CUDA and its compiler. The container runtime brings the driver.
FROM python:3.12-bookworm
COPY . /src
WORKDIR /src
ENV PIP_NO_CACHE_DIR=1
RUN GLM_JAX_CUDA=ON pip install ".[cuda13]"
WORKDIR /
# Downloaded weights and compiled programs.
ENV XDG_CACHE_HOME=/cache NVIDIA_DRIVER_CAPABILITIES=compute,utility
VOLUME /cache
EXPOSE 8000
ENTRYPOINT ["glm-jax"]
CMD ["serve", "--host", "0.0.0.0"]
