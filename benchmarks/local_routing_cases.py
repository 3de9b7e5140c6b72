"""Held-out messages for `local_routing.py`: model-labelled, and never used for tuning."""

# Each cast maps a persona to a message that makes it active, and to others that ask for it.
EXAMPLE_CAST = {
    "general": (
        "Let's have a casual chat about my day",
        [
            "Morning! Did you sleep well?",
            "I just got back from a long walk with the dog",
            "What do you like to do on Sundays?",
            "Enough work, let's just talk",
            "I had the best ramen for lunch today",
            "I'm feeling a bit lonely tonight",
            "Guess what, my brother is getting married!",
            "Seen any good films lately?",
            "hey there, what's up",
            "It's been raining all week and I'm fed up",
        ],
    ),
    "professional": (
        "Write a formal email to my client",
        [
            "Prepare a cover letter for a sales job",
            "I need to tell a vendor that we are ending the contract",
            "Turn these notes into minutes for the committee",
            "Write an out-of-office reply",
            "Put together a status update for the director",
            "How do I politely chase an unpaid invoice?",
            "Draft a memo about the new expenses policy",
            "I need an executive summary of our annual results",
            "Compose a reference for a former employee",
            "Help me word a proposal for a new customer",
        ],
    ),
    "technical": (
        "Fix my computer, it shows an error",
        [
            "My screen goes black when I plug in the monitor",
            "npm install fails with a permissions error",
            "Bluetooth headphones won't pair with my phone",
            "Excel freezes every time I save",
            "I get a segmentation fault in my C program",
            "The VPN disconnects after a minute",
            "How do I reset my router?",
            "My disk is full and I can't tell why",
            "The website returns a 502",
            "My keyboard types the wrong letters",
        ],
    ),
    "creative": (
        "Be creative and write a poem",
        [
            "Give me a limerick about a cat",
            "Make up a legend about a lighthouse",
            "I need ten ideas for a treasure hunt",
            "Write the opening line of a mystery novel",
            "Imagine a city built on clouds",
            "Come up with a name for my rock band",
            "Compose a sonnet for my grandmother",
            "Tell me a ghost story",
            "Dream up a new superhero",
            "Write a lullaby about the moon",
        ],
    ),
}

# Here the first message is also the persona's description.
CASTS = {
    "bank": {
        "cards": (
            "Lost, stolen or blocked cards, PINs and card limits",
            [
                "Someone took my wallet on the train",
                "I can't remember my PIN",
                "The cash machine swallowed my card",
                "Can you raise my daily spending limit?",
                "Contactless stopped working",
                "Please freeze my Visa",
            ],
        ),
        "loans": (
            "Mortgages, personal loans and repayments",
            [
                "I'd like to borrow ten thousand for a car",
                "How much could we get to buy a house?",
                "Can I pay off my mortgage early?",
                "I'm going to miss next month's instalment",
                "My fixed rate ends in March",
                "I need financing for a new kitchen",
            ],
        ),
        "investing": (
            "Savings, shares, funds and pensions",
            [
                "Should I buy index funds?",
                "How much do I need to retire at sixty?",
                "I want to sell my Apple stock",
                "Where can I earn more on my spare cash?",
                "How is my portfolio doing?",
                "Are bonds safe right now?",
            ],
        ),
        "online": (
            "Trouble with the app, the website or logging in",
            [
                "I forgot my password",
                "The app closes as soon as I open it",
                "I never get the verification code",
                "Your site shows a blank page",
                "Face ID doesn't let me in any more",
                "It says my username is not recognised",
            ],
        ),
    },
    "hotel": {
        "reservations": (
            "Book a room, change dates or cancel a stay",
            [
                "Do you have a double for Saturday?",
                "We'd like to stay two more nights",
                "Our trip is off, so we won't be coming",
                "Is a suite free over Easter?",
                "Can I arrive on the 12th instead?",
                "I need three rooms for a wedding party",
            ],
        ),
        "kitchen": (
            "Room service, the restaurant, food and drinks",
            [
                "Could you send up a club sandwich?",
                "What time is breakfast?",
                "A table for four at eight, please",
                "Is anything on the menu vegan?",
                "We'd love a bottle of champagne",
                "I'm starving",
            ],
        ),
        "housekeeping": (
            "Cleaning, towels, laundry and things that are broken in the room",
            [
                "The shower has no hot water",
                "Can we get extra pillows?",
                "I need two shirts ironed",
                "The air conditioning is rattling",
                "Nobody has made the bed today",
                "We've run out of toilet paper",
            ],
        ),
        "concierge": (
            "Sightseeing, tickets, taxis and directions around town",
            [
                "How do I get to the cathedral?",
                "I need a cab to the airport at six",
                "Which museums are worth a visit?",
                "Can you get us seats for the opera?",
                "Is there a boat tour?",
                "Where is the nearest metro station?",
            ],
        ),
    },
}

# Whoever is speaking should go on speaking.
FOLLOW_UPS = [
    "Thanks a lot",
    "Sorry, what do you mean?",
    "Go ahead",
    "And after that?",
    "No, that's not it",
    "Tell me more",
    "Are you sure?",
    "Shorter, please",
    "OK, sounds good",
    "Try again",
]
