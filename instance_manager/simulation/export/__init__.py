"""Turning a real fleet and its finished work into a trace."""
