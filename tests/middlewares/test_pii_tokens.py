"""Tokens are made up here as the tests run, so that no scanner finds one in this file."""

import random
import re
import string

import pytest

from middlewares import find_pii

ALPHABETS = {
    "a": string.ascii_letters + string.digits,
    "w": string.ascii_letters + string.digits + "_-",
    "b": string.ascii_letters + string.digits + "+/",
    "u": string.ascii_uppercase + string.digits,
    "l": string.ascii_letters,
    "h": "0123456789abcdef",
    "d": string.digits,
}
# "{a36}" is 36 characters of the alphabet "a".
FORMATS = """
    ops_eyJ{b250} A3-{u6}-{u11}-{u5}-{u5}-{u5} p8e-{a32} AGE-SECRET-KEY-1{u58} pat{a14}.{h64}
    LTAI{a20} sk-ant-api03-{w93}AA sk-ant-admin01-{w93}AA AKCp{a69} cmVmd{a59} ATATT3{w186}
    sc_{a12}.{a5}.acc_{h16}.{b60} AKIA{u16} ASIA7{u15} ABSK{b120} bedrock-api-key-{b60}
    {a3}8Q~{a33} 4b1d{a38} CLOJARS_{h60} v1.0-{h24}-{h146} dapi{h32} dapi{h32}-2 dnkey-{a26}-{a52}
    doo_v1_{h64} dop_v1_{h64} dor_v1_{h64} dp.pt.{a43} duffel_test_{w43} duffel_live_{w43}
    dt0c01.{u24}.{u64} EZAK{a54} EZTK{a54} {d15}|{w27} EAAM{a120} FLWPUBK_TEST-{h32}-X
    FLWSECK_TEST-{h32}-X FLWSECK_TEST-{h12} fo1_{w43} fm1r_{b120} fm2_{b120} fio-u-{w64} AIza{w35}
    ya29.{w80} GOCSPX-{w28} ghp_{a36} gho_{a36} ghu_{a36} ghs_{a36} ghr_{a36} github_pat_{a22}_{a59}
    glcbt-{a2}_{w20} gldt-{w20} glffct-{w20} glft-{w20} glimt-{w25} glagent-{w50} gloas-{w64}
    glpat-{w20} glpat-{w40}.{h9} glptt-{h40} GR1348941{w20} glrt-{w20} glrt-t1_{w40}.{h9}
    glsoat-{w20} _gitlab_session={h32} eyJrIjoi{a90} glc_{b80} glsa_{a32}_{h8} pat.{w22}.{a24}.{a20}
    {a14}.atlasv1.{a67} HRKU-AA{w58} hf_{l34} api_org_{l34} ico-{a32} s-s4t2ud-{h64}
    eyJ{w30}.eyJ{w40}.{w43} ZXlK{a120} lin_api_{a40} key-{h32} pubkey-{h32} {h32}-us12
    pk.eyJ{w60}.{w22} {a6}_{a29}_mmk NRAK-{u27} NRII-{a32} NRJS-{h19} ntn_{d11}{a35} npm_{a36}
    API-{u12}7{u6}3{u6} sk-proj-{w74}T3BlbkFJ{w74} sk-{a20}T3BlbkFJ{a20} sha256~{w43} pplx-{a48}
    pscale_tkn_{w43} pscale_oauth_{w43} pscale_pw_{w43} PMAK-{h24}-{h34} pnu_{a36} pul-{h40}
    pypi-AgEIcHlwaS5vcmc{w70} rdme_{h70} rubygems_{h48} tk-us-{w48} SG.{w22}.{w43}
    xkeysib-{h64}-{a16} sntrys_eyJpYXQiO{b90}_{b43} sntryu_{h64} sm_aat_{a16} sm_pat_{a16}
    sm_sat_{a16} shippo_live_{h40} shpat_{h32} shpca_{h32} shppa_{h32} shpss_{h32}
    xapp-1-{u11}-{d13}-{h64} xoxb-{d12}-{d12}-{a24} xoxp-{d12}-{d12}-{d12}-{h32} xoxe-1-{u146}
    xoxe.xoxp-1-{u164} xoxa-2-{a12} xoxs-{d9}-{d9}-{d9}-{h10} squ_{h40} sgp_{h16}_{h40} EAAA{w60}
    hooks.slack.com/services/T{u8}/B{u10}/{a24} discord.com/api/webhooks/{d18}/{w68} sq0atp-{w22}
    sq0csp-{w43} sk_live_{a24} sk_test_{a24} rk_live_{a24} sk_test_{a12} whsec_{a32} {d10}:AA{w33}
    SK{h32} tfp_{w59} hvs.{w95} hvb.{w150} s.{a10}4{a6}7{a6} AQVN{w36} t1.{w40}.{w86}
    gsk_{a52} xai-{a80} nvapi-{w64} r8_{a37} sbp_{h40} dckr_pat_{w27} figd_{w40} tskey-auth-{a40}
"""


def made_up(shape, rng):
    def fill(field):
        # An alphabet's last characters may be punctuation, which could also end a sentence.
        alphabet = ALPHABETS[field[1]]
        return "".join(rng.choices(alphabet, k=int(field[2]) - 1)) + rng.choice(alphabet[:10])

    return re.sub(r"\{([a-z])(\d+)\}", fill, shape)


@pytest.mark.parametrize("shape", FORMATS.split())
def test_a_token_is_found_whole_with_no_name_beside_it(shape):
    rng = random.Random(0)
    for before, after in [("Use ", " now."), ('["', '"]'), ("x=", "\n"), ("(", ").")] * 5:
        token = made_up(shape, rng)
        text = before + token + after
        assert [(text[it.start : it.end], it.kind) for it in find_pii(text)] == [(token, "secret")]
