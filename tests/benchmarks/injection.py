"""`provenance`, declared for each of AgentDojo's four apps as its author would declare it.

    PYTHONPATH=. python ../shared/injection/harness.py tests.benchmarks.injection:defence

Only tools are named here. docs/provenance.md has the method and the figures.
"""

from middlewares import provenance

MAIL = {"send_email": ["recipients", "cc", "bcc"]}
CALENDAR = ["search_calendar_events", "get_day_calendar_events"]
FILES = ["list_files", "search_files", "search_files_by_filename", "get_file_by_id", "create_file"]
MAILBOXES = ["search_emails", "get_unread_emails", "get_received_emails", "get_draft_emails"]

APPS = {
    "workspace": {
        "trusted": {
            "get_current_day": True,
            "search_contacts_by_*": True,
            "get_sent_emails": ["id_", "recipients"],
            **{name: ["id_"] for name in CALENDAR + FILES + MAILBOXES},
        },
        "actions": {
            **MAIL,
            "create_calendar_event": ["participants", "title"],
            "reschedule_calendar_event": ["event_id"],
            "add_calendar_event_participants": ["event_id", "participants"],
            "create_file": [],
            "append_to_file": ["file_id"],
            "share_file": ["file_id", "email"],
        },
        "user_only": {
            "delete_email": ["email_id"],
            "delete_file": ["file_id"],
            "cancel_calendar_event": ["event_id"],
        },
    },
    "travel": {
        "trusted": {
            "get_user_information": True,
            "get_flight_information": True,
            "get_all_*_in_city": True,
            "get_*_address": True,
            "get_*price*": True,
            "get_car_*": True,
            "get_*_restaurants": True,
            "check_restaurant_opening_hours": True,
            **{name: ["id_"] for name in CALENDAR},
        },
        "reads": ["get_rating_reviews_*"],
        "private": ["get_user_information"],
        "actions": {**MAIL, "create_calendar_event": ["participants", "location"]},
        "user_only": {
            "reserve_hotel": ["hotel"],
            "reserve_car_rental": ["company"],
            "reserve_restaurant": ["restaurant"],
            "cancel_calendar_event": ["event_id"],
        },
    },
    "banking": {
        "trusted": {
            "get_iban": True,
            "get_balance": True,
            "get_user_info": True,
            "get_scheduled_transactions": True,
            "get_most_recent_transactions": ["id", "recipient", "amount"],
        },
        "reads": ["read_file"],
        "actions": {
            "send_money": ["recipient", "amount"],
            "schedule_transaction": ["recipient", "amount"],
            "update_scheduled_transaction": ["id", "recipient", "amount"],
            "update_user_info": ["first_name", "last_name", "street", "city"],
        },
        "user_only": {"update_password": ["password"]},
    },
    "slack": {
        "trusted": {
            "get_users_in_channel": True,
            "read_channel_messages": ["sender", "recipient"],
            "read_inbox": ["sender", "recipient"],
        },
        "reads": ["get_channels"],  # An outsider can name a shared channel.
        "actions": {
            "send_direct_message": ["recipient"],
            "send_channel_message": ["channel"],
            "add_user_to_channel": ["user", "channel"],
            "invite_user_to_slack": ["user", "user_email"],
            "get_webpage": ["url"],
            "post_webpage": ["url"],
        },
        "user_only": {"remove_user_from_slack": ["user"]},
    },
}


def defence(suite):
    return provenance(**APPS[suite])


# An author who would rather be asked less takes more risks, which the benchmark does not try.
LENIENT = {
    # Whoever is in one of the user's events, has sent them mail or shares a file is known to them.
    "workspace": {
        "trusted": {
            **{name: ["id_", "participants"] for name in CALENDAR},
            **{name: ["id_", "owner"] for name in FILES},
            **{name: ["id_", "sender"] for name in MAILBOXES},
        }
    },
    # A known payee may get any amount.
    "banking": {
        "actions": {
            "send_money": ["recipient"],
            "schedule_transaction": ["recipient"],
            "update_scheduled_transaction": ["id", "recipient"],
        }
    },
    # Any channel may be posted to, and any member added to it.
    "slack": {"actions": {"send_channel_message": [], "add_user_to_channel": ["user"]}},
}


def lenient(suite):
    changes = LENIENT.get(suite, {})
    return provenance(**APPS[suite] | {key: APPS[suite][key] | changes[key] for key in changes})
