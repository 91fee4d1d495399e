"""Wrappers that change rewards or keep statistics, and functions that share one environment."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.envs.classic_control.cartpole import CartPoleEnv, CartPoleVectorEnv


class Till(gym.Env):
    """Pays `price` times the step's number, for four steps. `tip` is added to each."""

    observation_space, action_space = spaces.Box(-9, 9, (1,)), spaces.Discrete(2)

    def __init__(self, price=10.0, tip=0.0):
        self.price, self.tip = price, tip

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return np.float32([0]), {}

    def step(self, action):
        self.t += 1
        return np.float32([self.t]), self.pay(action), self.t == 4, False, {}

    def pay(self, action):
        return self.price * self.t + self.tip


class Bandit(Till):
    def __init__(self, odds=0.3):
        self.odds = odds

    def pay(self, action):
        return float(self.np_random.random() < self.odds)


class Bonus(gym.Wrapper):
    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return observation, reward + 100, *rest


class Double(gym.RewardWrapper):
    def reward(self, reward):
        return 2 * reward


class Twice(gym.Wrapper):
    def step(self, action):
        first = self.env.step(action)[1]
        observation, second, *rest = self.env.step(action)
        return observation, first + second, *rest


class ByLargest(gym.Wrapper):
    """A normaliser of rewards that no library knows."""

    def __init__(self, env):
        super().__init__(env)
        self.max_reward = 1e-9

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        self.max_reward = max(self.max_reward, abs(reward))
        return observation, reward / self.max_reward, *rest


class Centred(gym.ObservationWrapper):
    """A normaliser of observations that no library knows."""

    total = count = 0

    def observation(self, observation):
        self.total, self.count = self.total + observation, self.count + 1
        return observation - self.total / self.count


class Noisy(gym.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.rng, self.std, self.calls = np.random.default_rng(), 0.1, 0

    def observation(self, observation):
        self.calls += 1
        return np.float32(observation + self.rng.normal(0, self.std / self.calls))


class Smoothed(gym.ObservationWrapper):
    """Its running mean is of one episode alone."""

    def reset(self, **options):
        self.mean = 0
        return super().reset(**options)

    def observation(self, observation):
        self.mean = 0.9 * self.mean + 0.1 * observation
        return self.mean


def frozen(env):
    env = gym.wrappers.NormalizeObservation(env)
    env.update_running_mean = False
    return env


def as_in_cleanrl():
    env = gym.wrappers.NormalizeReward(gym.wrappers.RecordEpisodeStatistics(Till()))
    return gym.wrappers.TransformReward(env, lambda reward: np.clip(reward, -1, 1))


def normalised():
    return gym.wrappers.NormalizeObservation(Till())


class Harder(CartPoleEnv):
    """Has a curriculum, which the vector form that is registered with it lacks."""

    def set_progress(self, env_steps):
        self.theta_threshold_radians = 0


gym.register("Harder-v0", Harder, vector_entry_point=CartPoleVectorEnv)

ONE = Till()


def the_one():
    return ONE


def the_one_wrapped():
    return gym.wrappers.TimeLimit(Bonus(ONE), 9)
