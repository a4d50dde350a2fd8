"""Judging rows and models: is this row strange, and can this model be trusted?"""
