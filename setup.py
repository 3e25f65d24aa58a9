"""The one compiled file. It only adds speed, so the install goes on without it where there is no compiler."""

from setuptools import Extension, setup

KERNEL = Extension(
    "wsi_features.slides.readers.decoding._interpolation",
    ["wsi_features/slides/readers/decoding/_interpolation.c"],
    extra_compile_args=["-O3", "-ffp-contract=off"],
    optional=True,
)

setup(ext_modules=[KERNEL])
