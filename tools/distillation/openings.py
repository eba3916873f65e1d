"""The built-in prompts. We write how each one opens and closes; the target writes the middle."""

import random
import re
from dataclasses import dataclass


def _options(text: str) -> list[str]:
    return text.split("|")


_NAMES = _options(
    "Aisha|Alex|Amy|Anna|Bob|Carlos|Chen|Daniel|David|Elena|Emily|Emma|Frank|Grace|Hannah|Henry|Ivan|Jack|"
    "Jane|Jenny|John|Julia|Kevin|Laura|Leo|Lily|Lisa|Lucy|Maria|Mark|Mary|Max|Mike|Nina|Olivia|Omar|Paul|"
    "Peter|Priya|Rachel|Sam|Sarah|Sophie|Tim|Tom|Tony|Victor|Wendy|Zoe|Mr. Lee|Mrs. Brown|A farmer|"
    "A baker|A teacher|A store|A school|A company|A factory|A library|A restaurant"
)
_QUANTITIES = _options(
    "has {n}|has {n} {thing} and|bought {n}|buys {n} {thing} for $|sells {n}|sold {n} {thing} on Monday|"
    "earns ${n}|spent ${n} on|saves ${n}|pays ${n}|needs {n}|makes {n} {thing} every|collected {n}|"
    "wants to buy|is planning|is making|has twice as many {thing} as|has {n} more {thing} than|"
    "travels {n} miles|works {n} hours|runs|reads {n} pages|gives {n} {thing} to|gets a {n}% discount|"
    "spends {n} minutes|had {n} {thing}. Half of|orders {n} packs of|is {n} years old|invests ${n}00"
)
_THINGS = _options(
    "apples|books|cookies|pencils|tickets|chairs|stickers|bottles|cakes|cards|shirts|toys|coins|candies|"
    "pizzas|trees|cows|stamps|balloons|bags|plants|shells|cups|peaches|bikes|sandwiches|notebooks|fish|"
    "roses|bricks"
)
_MATHS_OPENINGS = _options(
    "There are {n}|In a class of {n} students,|A train|A rectangle|The price of|The sum of|"
    "A bag contains {n}|Solve for x:|Find the|What is the probability|If {n}|A tank holds {n}|"
    "The average of|Calculate the|A recipe calls for|The population of|A triangle has|Let f(x) =|"
    "The ratio of|Each box holds {n}"
)
_MATHS_CLOSINGS = _options(
    "||\nThink step by step.|\nShow your working.| Explain your reasoning step by step.|"
    "\nWork through it step by step and give the final answer in \\boxed{}.|"
    "\nReason step by step, then put the answer inside \\boxed{}.|"
    "\nPlease solve this step by step. Write your final answer as \\boxed{}."
)
_CODE_REQUESTS = _options(
    "Complete the following function:|Implement this Python function:|Write the body of this function.|"
    "Solve the following problem in Python:|Finish this code so that the tests pass:|"
    "Write a correct solution for the problem below:|Please write a solution that passes its tests:|"
    "Here is a programming problem. Write a solution and check it:"
)
_IMPORTS = _options("|||\n|\n\n|from typing import List\n\n\n|import math\n\n\n|import re\n\n")
_VERBS = _options(
    "count|find|is|has|get|sum|sort|remove|filter|merge|max|min|check|split|reverse|parse|make|next|longest|"
    "largest|unique|replace|compare|encode|rotate|group|convert|add|first|all"
)
_NOUNS = _options(
    "words|digits|primes|even|odd|pairs|letters|numbers|duplicates|factors|substring|prefix|sorted|values|"
    "brackets|squares|negative|items|spaces|intervals|matrix|binary|average|sequence|upper|divisors|keys|valid"
)
_ARGUMENTS = _options(
    "(n)|(s)|(x)|(lst)|(arr)|(text)|(a, b)|(nums, k)|(n: int) -> int|(s: str) -> str|(text: str) -> bool|"
    "(values: List[int]) -> List[int]|(words: List[str]) -> int|(numbers: list)|(s1, s2)"
)
_DOCSTRINGS = _options(
    "\n    Given| Given a| Return|\n    Write a function that|You are given|\n    Create a function| Check|"
    "\n    This function takes|\n    Returns"
)
_CODE_OPENINGS = _options(
    "Write a Python function that|Write a program to|Implement a|Write a function to {verb}|"
    "Given an array of|Given a string,|How do I {verb}|Create a Python class|Write a Python script that|"
    "Write a JavaScript function|Write a SQL query|What is the time complexity of|Design an algorithm"
)
_TOPICS = _options(
    "history|physics|chemistry|biology|economics|law|travel|cooking|music|film|medicine|education|climate|"
    "philosophy|marketing|sport|space|art|politics|technology|psychology|business|literature|geography|"
    "machine learning|energy|health|language|engineering|ethics|finance|nature|culture|statistics"
)
_CHAT_OPENINGS = _options(
    "||||What|What are the|How|How does|Why|Explain|Describe|Compare|Discuss the|List|Suggest|Can you|I need|"
    "Help me|Write a short story about|Write a poem|Write an email to|Write a blog post about|Draft a|"
    "Write an essay on|Pretend you are|Imagine|You are a|Summarize this text:\n|Rewrite this paragraph:\n|"
    "Extract the|Classify the following|Read this and answer the question:\n|Here is a riddle:|Create a plan|"
    "I have a question about {topic}.|In {topic}, what|As an expert in {topic}, explain|"
    "I am studying {topic}. How|Give an overview of {topic} in|Write about {topic} and"
)


@dataclass(frozen=True)
class Opening:
    text: str
    end_pattern: str = ""  # the target's text is cut where this first matches
    closing: str = ""

    def complete(self, middle: str, finished: bool) -> str:
        """The whole prompt. Text that ran out of tokens is cut back to its last full sentence or line."""
        if self.end_pattern and (end := re.search(self.end_pattern, middle)):
            middle = middle[: end.start()]
        elif not finished and (sentences := re.match(r".*(?:[.?!](?=\s)|\n)", middle, re.DOTALL)):
            middle = sentences.group()
        return (self.text + middle).strip() + self.closing


def draw_opening(rng: random.Random) -> Opening:
    """Three in ten are maths, three are code and four are chat."""
    pick = rng.choice

    def fill(template: str) -> str:
        number = rng.randint(2, pick((12, 30, 100))) * pick((1, 1, 1, 5, 10))
        return template.format(n=number, thing=pick(_THINGS), verb=pick(_VERBS), topic=pick(_TOPICS))

    kind = rng.random()
    if kind < 0.3:
        text = f"{pick(_NAMES)} {pick(_QUANTITIES)}" if kind < 0.23 else pick(_MATHS_OPENINGS)
        return Opening(fill(text), r"(?<=\?)|\n", pick(_MATHS_CLOSINGS))
    if kind < 0.52:
        signature = f"def {pick(_VERBS)}_{pick(_NOUNS)}{pick(_ARGUMENTS)}:"
        text = f'{pick(_CODE_REQUESTS)}\n```python\n{pick(_IMPORTS)}{signature}\n    """{pick(_DOCSTRINGS)}'
        return Opening(text, r'"""|```', '\n    """\n```')
    return Opening(fill(pick(_CODE_OPENINGS if kind < 0.6 else _CHAT_OPENINGS)))
