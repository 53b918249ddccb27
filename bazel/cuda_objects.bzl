"""Compiles CUDA sources with nvcc."""

load("@environment//:cuda.bzl", "ARCHITECTURES", "NVCC")

def cuda_objects(name, srcs, hdrs):
    """A filegroup of one object for each of `srcs`, or an empty one where there is no nvcc."""
    objects = []
    for source in srcs if NVCC else []:
        targets = [sm for sm in ARCHITECTURES if sm == "90a" or "/hopper/" not in source]
        if not targets:
            continue
        objects.append(source + ".pic.o")
        native.genrule(
            name = source.replace("/", "_").replace(".", "_"),
            srcs = [source, "@environment//:header_files"] + hdrs,
            outs = objects[-1:],
            cmd = " ".join([
                NVCC,
                "-c $(location {}) -o $@".format(source),
                "-std=c++17 -O3 -DNDEBUG -DGLM_WITH_CUDA --expt-relaxed-constexpr",
                "-Xcompiler=-fPIC,-fvisibility=hidden,-O1",
                "-Icustom_calls",
                "-isystem external/environment/include -isystem external/environment/python",
            ] + ["-gencode=arch=compute_{0},code=sm_{0}".format(sm) for sm in targets]),
        )
    native.filegroup(name = name, srcs = objects)
