"""`--values`: does each rank hold the numbers that the plan gives it?"""
