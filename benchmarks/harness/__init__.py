"""How closely the simulator predicts live runs, and what the load test itself costs."""
