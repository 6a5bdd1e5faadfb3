"""Model-written samples of what tools return, with each personal value between « and »."""

ESC = "\x1b"

STRUCTURED = {
    "escapes": [
        r'{"note": "\u8bf7\u8054\u7cfb«kim@example.com»\u8c22"}',
        r'{"to": "«jos\u00e9@example.com»", "at": "\ud83d\ude00«415-555-0132»"}',
        r'{"to": "\u003c«bob\u0040example.com»\u003e", "tel": "«\u002B44 20 7946 0958»"}',
        r'{"text": "{\"to\": \"Hi\\n«bob@example.com»\", \"x\": \"\\u7cfb«a@b.io»\"}"}',
        r'{"user": "CORP\\«tom@example.com»", "page": "a\f«bob@example.com»"}',
        r'{"url": "postgres:\/\/app:«s3cret»@db\/main", "password": "«ab\"cd12»"}',
        r"«bob\_lee@example\.com» and «\+44 20 7946 0958» or «415\-555\-0132»",
        "é«10.1.2.3» café«8.8.8.8» &lt;«bob&#64;example.com»&gt; «415&nbsp;555&nbsp;0132»",
        "**«bob**@example.com», _«415-555-0132»_, **Password:** «hunter22», <b>«ann</b>@b.io»",
        "/find?q=mail%20«bob%40example.com»",
    ],
    "colours": [
        f"{ESC}[31m«bob@example.com»{ESC}[0m {ESC}[1;32m«10.1.2.3»{ESC}[0m",
        f"{ESC}[38;5;196m«4111111111111111»{ESC}(B{ESC}[m «bob@{ESC}[01;31m{ESC}[Kexample.com»",
        f"{ESC}[34mpassword{ESC}[0m={ESC}[33m«hunter22»{ESC}[0m",
        r'"\u001b[31m«bob@example.com»\u001b[0m" \x1b[1m«415-555-0132» \033[0m«078-05-1120»',
        f"{ESC}]8;;mailto:«bob@example.com»{ESC}\\«bob@example.com»{ESC}]8;;{ESC}\\",
    ],
    "tables": [
        "name,phone,ssn\nAnn,«4155550132»,«078051120»\nBob,«4155550133»,«219099999»\n",
        "\ufeffStaff, March\r\n\r\nPhone;Name;Total\r\n«4155550132»;A;4155550199\r\n;;\r\n\r\n"
        "«4155550133»;B;1234567890",
        "Staff,,\nid,Home Phone,SSN\r4155550100,«4155550132.0»,«78051120»\r",
        "name\tmobilePhone\tcreated_at\nAnn\t«4155550132»\t1718035200\n\t«4155550133»\t\n",
        "| Name | **Phone** | Order |\n|---|--:|---|\n| Ann | «4155550132» | 415-555-0100 |\n"
        "| Bob | «4155550133» | 415-555-0101 |\n\nThat is 4155550134 in all.",
        'name,note,phone\n"Lee, Ann","a\nb ""c""","«4155550132»"\nBob,call «555 0123»,«4155550133»',
        "name, type, phone\nAnn, mobile,\nBob, home, «4155550132»\n",
        "  name       phone  views\n0  Ann  «4155550132»  4155550\n1  Bob  «4155550133»  4155551",
        "+---+---+\n| id | ssn |\n+---+---+\n| 1 | «078051120» |\n+---+---+\n",
        "USER   PASSWORD\nann    «letmein»\n\nThat is all\nof  them\n",
        "user,password\nann,«letmein»\nbob,«c0rrect»\ncat,\n",
        "phone\n" + "«4155550132»\n" * 12 + "Total 4155550199",
        r'{"n": 1, "csv": "phone,name\n«4155550132»,Ann\n«4155550133»,Bob", "id": 4155550100}',
        "name,phone\nAnn,«4155550132»\n\nsku,stock\n4155550133,4155550134\n",
    ],
    "names": [
        '{"phone": «4155550132», "views": 4155550199, "card": «4111111111111111»}',
        '{"phones": [' + "«4155550132», " * 12 + '«4155550133»], "n": [4155550199]}',
        '{"columns": ["name", "id", "ssn"], "rows": [["A, B", 219099999, «219099998»]]}',
        '[{"name": "DB_PASSWORD", "value": "«c0rrectH0rse»"}, {"name": "A", "value": "abcdef12"}]',
        '{"value": "«c0rrectH0rse»", "name": "DB_PASSWORD"} {"key": "phone", "value": "«5550123»"}',
        "- name: API_TOKEN\n  value: «0123456789abcdef»\n- name: PORT\n  value: 8080",
        '<password>«let me in»</password><add key="DbPassword" value="«letmein»"/>',
        "<u><phone>«4155550132»</phone><n>4155550199</n><apiKey>«0123456789abcdef»</apiKey></u>",
        "Cookie: theme=dark; sessionid=«abc123def456»; lang=en\nHost: example.com",
        "Set-Cookie: sid=«a1b2c3d4e5»; Path=/; Domain=shop.example.com; HttpOnly",
        '{"Authorization": "Basic «dXNlcjpwYXNz»", "X-Api-Key": "«0123456789abcdef»"}',
        "Authorization: Token «0123456789abcdef»\nDB_PASS=«letmein»\nSECRET_KEY=«0123456789abcdef»",
        'DB_PASSWORD=«supersecret»\n{"password": "«my_secret_password»"}',
        r'{"text": "{\"log\": \"api_key=\\\"«0123456789abcdef»\\\"\"}", "v": "«415-555-0132»"}',
        "mysql://app:«p@ssw0rd»@db/main",
    ],
}

SAMPLES = [sample for samples in STRUCTURED.values() for sample in samples]

CODE = [
    "password = base64.b64decode(raw)",
    "PASSWORD=$DB_PASSWORD token=${GITHUB_TOKEN_2} secret: ${{ secrets.DEPLOY_KEY_2024 }}",
    'mysql://{login}:{phrase}@{host} redis://:%s@%s ftp://user:<password>@host "a://b:${PW}@c"',
    'password = os.environ["PW_2"]; password=self.password1; connect(password=password)',
    '{"password": "********", "token_type": "Bearer", "api_key": "YOUR_API_KEY_HERE"}',
    'getpass("Enter your password: "), if password == "": token = tokens[0].lower()',
    "usage: login <user> <password> <host>",
    "| Option | Meaning |\n|---|---|\n| password | Secret |\n| hostname | Machine |\n",
    "def connect(user, password, host):\n    first, second, third = parts\n",
    'REQUIRED.  Value MUST be "password".\n\n    username\n        log.debug(client)\n',
    "lib/ops.py,sha256=sk_HDVLeOoNeF4VOGHDI0iUT8YHeeOJjxyZTO4q0ddE,13 ksh (<< 93u+20120801-3.1)",
    "call 46004821-d505-4a3c-8648-8f4f44f8e4f4 or 729396b3-9ac7-ba37-76cd-8f4f44f8e4f4",
    "listening on 0.0.0.0:8080 and 127.0.0.1, mask 255.255.255.0",
    '{"phone_verified_at": 1718035200, "card_id": 1234567890123456, "contact": {"ts": 1718035200}}',
    "curve25519-sha256@libssh.org getty@tty1.service react@18.2.0-canary.abc",
]

LOOK_ALIKES = [
    "Your order number is 415-555-0132, and its tracking code is 4111111111111111.",
    '{"orderId": "415-555-0132", "invoiceNo": "078-05-1120", "userId": 4111111111111111}',
    "Reservation 020 7946 0958, lot 123-45-6789, batch 0412 345 678 and #415-555-0132.",
    "We upgraded from 2.4.10.1 to 2.4.11.0, and nginx/1.25.3.1 needs lib-4.9.0.80.",
    "3.2.1.4 Results\nAssemblyVersion 4.0.30319.1, Newtonsoft 13.0.1.2 or 1.0.0.0",
    "The message 4111111111111111110 was sent. Profit rose by +12500000 to +1234567.89.",
    "Sizes 256 512 1024 or 200 400 1000, bytes 01 02 03 04 05 06, digits 0123456789.",
    "Phones sold by 1718035200 and 1718035200123; see scan_415-555-0132.pdf and 000-00-0000.",
]
