def tested_types(): return {"llama"}
