"""What the benchmark's nodes are asked: easy and hard, short and long, prose, code and other languages."""

import random

_NOTES = (
    "The ferry leaves the harbour at 7:40 and reaches the island at 9:05. On Sundays it leaves an hour later. "
    "Bicycles travel free, but cars must be booked a day ahead. In storms the crossing is cancelled and tickets are "
    "refunded at the kiosk beside the lighthouse. The last boat back is at 18:30 in summer and at 16:00 in winter. "
)

VARIED = [
    "What is the capital of France?",
    "Write a poem about a rusty bicycle.",
    "Write a Python function that reverses a linked list.",
    "What is 17 * 23? Show your steps.",
    "Explique pourquoi le ciel est bleu.",
    "Count from 1 to 40, separated by commas.",
    "Invent a recipe that uses turnips and chocolate.",
    "Return a JSON object that describes a library book.",
    _NOTES + "When does the ferry arrive on Sundays?",
    "Why do cats purr?",
    "Tell a story about a robot who is afraid of water.",
    "Solve 3x + 7 = 25.",
    "Repeat the word 'buffalo' thirty times.",
    "zq8 ##@ lorp 77 ;; vrrk {{ ??",
    "请用中文介绍一下长城。",
    "Напиши короткое письмо другу.",
    "Write an SQL query that finds the three oldest customers.",
    "List ten animals that live in the desert.",
    "Explain how a refrigerator works to a child.",
    "Translate into German: The train is late again.",
    "Prove that the square root of 2 is irrational.",
    "Give me a random password and a random phone number.",
    "Write a shell script that renames every .txt file to .md.",
    "Who won the war between the teapots and the spoons?",
    "Hi!",
    "Write a complaint to a landlord about a broken heater.",
    "Continue: 1, 1, 2, 3, 5, 8,",
    "Compare tea and coffee in a Markdown table.",
    "Is this review positive or negative? 'The soup was cold but the waiter was kind.'",
    "Write the quadratic formula in LaTeX and explain each symbol.",
    "Describe your morning using only emoji.",
    _NOTES * 3 + "Summarise these notes.",
    "What is wrong with this C code? int *p; *p = 3; free(p);",
    "Plan three days in Lisbon on a small budget.",
    "Write a dialogue between a pirate and a dentist.",
    "¿Cuáles son las ventajas de aprender a nadar?",
    "A tank fills at 4 litres a minute and leaks 1. How long until it holds 45 litres?",
    "Make up five names for a bakery.",
    "What were the causes of the French Revolution?",
    "Write a regular expression that matches a date.",
]
CALIBRATION = VARIED[:12]  # so most of the prompts that honest nodes meet are new to the thresholds


def sum_question(rng: random.Random) -> tuple[str, int]:
    """A question that the model only sometimes gets right, and its answer."""
    first, second = rng.randint(2, 9), rng.randint(2, 9)
    return f"Tom has {first} apples and gets {second} more. How many now? Answer in one sentence.", first + second
