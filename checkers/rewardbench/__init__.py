"""RewardBench: does a judge or a reward model prefer the better answer?"""
