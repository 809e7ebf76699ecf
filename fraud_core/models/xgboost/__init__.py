"""A bag of XGBoost models, whose tree count is chosen on their pooled out-of-fold scores."""
