from kvroute_protocols.apis.body import decode_request as decode_request
