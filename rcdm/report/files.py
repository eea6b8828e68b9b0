from rcdm.storage import write_json
def write_summaries(results, folder):
    write_json(folder/"results.json", results)
