"""Bills each order once, however often it arrives: python consumer.py [DATABASE_FILE]"""

import sqlite3
import sys

import ackgate

# The handler runs in another thread, but only ever in one at a time.
db = sqlite3.connect(sys.argv[1] if len(sys.argv) > 1 else ":memory:", check_same_thread=False)
db.executescript("""
    CREATE TABLE IF NOT EXISTS inbox (message_id TEXT PRIMARY KEY);
    CREATE TABLE IF NOT EXISTS invoices (order_id TEXT, cents INTEGER CHECK (cents > 0));
""")


def bill(message: ackgate.Message) -> None:
    try:
        # One transaction: the inbox row exists exactly if the invoice does.
        with db:
            inbox = db.execute("INSERT OR IGNORE INTO inbox VALUES (?)", [message.message_id])
            if inbox.rowcount == 1:
                invoice = [message.payload["order_id"], message.payload["cents"]]
                db.execute("INSERT INTO invoices VALUES (?, ?)", invoice)
    except (KeyError, TypeError, sqlite3.IntegrityError) as error:
        # A bad order stays bad. Any other error, such as a locked database, is retried.
        raise ackgate.GiveUp(repr(error)) from error


ackgate.Client().work("billing", bill)
