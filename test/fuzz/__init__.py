"""A differential tester: it draws whole programs, and holds npucc's results to eager's."""
