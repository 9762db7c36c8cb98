"""Predictors: reference modules and the fast engines derived from them. Arrays only."""
