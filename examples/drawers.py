"""What agentic_ppo.py trains: a small task with an image and a tool, and a policy for it.

One of four drawers holds a digit, and an image shows which. In each turn the agent either opens a
drawer, which is a tool call, or names a digit, which ends the episode.
"""

from dataclasses import dataclass

import torch
from torch import nn

DIGITS, DRAWERS, TURNS = 4, 4, 3
POSITIONS = 8  # for the longest episode, with its padding
# The tokens: first the actions, which are the digits and a call to open each drawer.
ACTIONS = DIGITS + DRAWERS
START, EMPTY = ACTIONS, ACTIONS + 1


def draw_prompts(count: int) -> dict[str, torch.Tensor]:
    """Draw prompts at random. In each image, the quarter that stands for the drawer is bright."""
    drawer = torch.randint(DRAWERS, (count,))
    quarters = nn.functional.one_hot(drawer, DRAWERS).float().view(count, 2, 2)
    image = torch.kron(quarters, torch.ones(16, 16)) + torch.randn(count, 32, 32)
    return {"image": image, "drawer": drawer, "digit": torch.randint(DIGITS, (count,))}


@dataclass(frozen=True)
class Problem:
    """One prompt. The agent sees only the image."""

    image: torch.Tensor
    drawer: int
    digit: int

    def open(self, call: int) -> int:
        """Run a tool call, and return the token that answers it."""
        return self.digit if call - DIGITS == self.drawer else EMPTY

    def reward(self, ids: list[int]) -> float:
        """Half a point for finding the digit, and half for naming it then."""
        has_found = self.digit in ids[::2]
        return (has_found + (has_found and has_answered(ids) and ids[-1] == self.digit)) / 2


def has_answered(ids: list[int]) -> bool:
    """Whether an episode ends with a digit of the agent's own. Its tokens are at odd positions."""
    return len(ids) % 2 == 0 and ids[-1] < DIGITS


def is_over(ids: list[int]) -> bool:
    return has_answered(ids) or len(ids) > 2 * TURNS


class Policy(nn.Module):
    """Chooses an action from the last token, and from the image as weighed for that position."""

    def __init__(self) -> None:
        super().__init__()
        self.by_token = nn.Parameter(torch.zeros(EMPTY + 1, ACTIONS))
        self.by_image = nn.Parameter(torch.zeros(POSITIONS, DRAWERS, ACTIONS))

    def forward(
        self, ids: torch.Tensor, position_ids: torch.Tensor, images: torch.Tensor
    ) -> torch.Tensor:
        """Give the log-probability of each action after each token. Each token has its image."""
        quarters = nn.functional.adaptive_avg_pool2d(images, 2).flatten(1)
        seen = torch.einsum("tq,tqa->ta", quarters, self.by_image[position_ids])
        return (self.by_token[ids] + seen).log_softmax(dim=1)

    @torch.no_grad()
    def act(self, ids: list[int], image: torch.Tensor) -> tuple[int, float]:
        """Sample the next action of an episode, and return it with its log-probability."""
        logp = self(torch.tensor(ids[-1:]), torch.tensor([len(ids) - 1]), image[None])[0]
        action = int(logp.exp().multinomial(1))
        return action, float(logp[action])
