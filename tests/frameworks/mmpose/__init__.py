from tests.frameworks.openmmlab import without_operators

without_operators()
