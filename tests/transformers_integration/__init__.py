import pytest

pytest.importorskip("transformers")
pytest.register_assert_rewrite("tests.transformers_integration.models")
pytest.register_assert_rewrite("tests.transformers_integration.generation.support")
