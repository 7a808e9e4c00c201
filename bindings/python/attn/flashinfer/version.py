"""The version of FlashInfer whose interface this is, which callers compare against."""

__version__ = "0.7.8"
